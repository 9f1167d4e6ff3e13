"""Listeners, certificates and announcing: how the appliance is reached, and by whom."""

from appliance.network.network import Network
from appliance.network.visitors import Visitor

__all__ = ["Network", "Visitor"]
