"""Listeners, certificates and announcing: how the appliance is reached, and by whom."""
