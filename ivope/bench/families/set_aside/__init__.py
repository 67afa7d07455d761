"""Families that are run only once a design is fixed. One that has shaped a design belongs with the tuning ones."""
