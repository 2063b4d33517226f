"""Device protocols and real drivers."""
