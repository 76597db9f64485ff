"""What every part of carpool builds on."""
