from tests.support.laptop import around, lmsp, stand_in

__all__ = ["around", "lmsp", "stand_in"]
