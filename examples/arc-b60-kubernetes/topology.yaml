# Qwen3 8B on two Intel Arc Pro B60 in one host, claimed through DRA.
version: 1
name: arc-b60
model: Qwen/Qwen3-8B
platform: xpu   # each role gets one card
kubernetes:
  pdctl_image: registry.example.com/pdctl:1   # yours, built from the Dockerfile
  devices:
    mode: dra
    selector: device.attributes["gpu.intel.com"].pciId == "0xe211"
