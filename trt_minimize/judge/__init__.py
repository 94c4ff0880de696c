"""Deciding whether lowered values are right: the tolerance rule, and its named exceptions."""
