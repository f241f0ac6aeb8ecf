"""Run prefill/decode-disaggregated vLLM from one topology file."""

__version__ = "0.2.0"
