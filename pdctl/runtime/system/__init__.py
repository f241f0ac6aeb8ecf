"""What a deployment takes from the machine, and gives back."""
