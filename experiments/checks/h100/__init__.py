"""Compiles for an H100 without one, and reports modelled time, memory and traffic."""
