"""The pass that scores a record, its backward pass, and where it runs."""
