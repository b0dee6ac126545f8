"""`python -m jaxmf`."""

from jaxmf.cli import main

main()
