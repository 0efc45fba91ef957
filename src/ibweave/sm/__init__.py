"""The subnet manager: observe, plan, verify, apply, publish."""
