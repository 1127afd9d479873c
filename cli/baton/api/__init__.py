"""The modules behind the names that `baton` exports."""
