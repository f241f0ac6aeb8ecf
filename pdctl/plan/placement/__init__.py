"""Which cores, nodes, devices and ports each instance gets."""
