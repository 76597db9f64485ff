"""One module for each outside library. They use only carpool's public names."""
