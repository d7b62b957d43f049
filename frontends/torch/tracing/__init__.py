"""Traces a Session's module for one kind of call, outside Dynamo."""
