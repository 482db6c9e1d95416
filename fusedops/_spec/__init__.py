"""Each family's arguments, result shapes and dtypes. No framework is imported here."""
