"""Writers for open formats. `registry` lists them."""
