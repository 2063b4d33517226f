"""The image that is shown: its selection, its anatomy, and its figures and movies."""
