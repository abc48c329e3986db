"""Ascend NPUs, through pyACL."""
