"""Code that routes share: access control, request bodies, pagination, waiting and responses."""
