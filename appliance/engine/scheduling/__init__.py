"""Which tokens are computed next. Plain Python: nothing here touches a model or a tensor."""
