"""Accelerators, one module a vendor. Each lists its devices in the order that its runtime numbers them."""
