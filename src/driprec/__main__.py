"""`python -m driprec` is the `drip` command."""

from driprec.cli.app import main

if __name__ == "__main__":
    main()
