"""The value from the logged rows alone: IV solves on smooth features, on the leaves of trees, or on counts."""
