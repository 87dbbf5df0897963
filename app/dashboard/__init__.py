"""The dashboard that `mesa runserver` serves."""
