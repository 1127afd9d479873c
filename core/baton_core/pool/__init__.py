"""The InferencePool: its spec, status, rules, CRD, names and labels."""
