"""Drop-in classes that need an optional library. Each is imported only when it is used."""
