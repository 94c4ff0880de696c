"""A running script -> a folder of cases: each graph that it compiles, with its options and the calls that it gets."""
