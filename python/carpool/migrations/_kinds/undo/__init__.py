"""Taking a reversible migration back."""
