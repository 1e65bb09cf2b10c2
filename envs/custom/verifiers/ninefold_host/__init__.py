"""The program that hosts a `verifiers` environment, in the interpreter that the environment is installed in.

Ninefold need not be installed there, so these files import only one another, the standard library and `verifiers`.
"""
