"""The process that keeps a deployment as its plan says."""
