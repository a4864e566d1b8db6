"""`python -m dg_aot` is the `dg-aot` command."""

from dg_aot.cli.app import main

main()
