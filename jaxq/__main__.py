"""`python -m jaxq` is the `jaxq` command."""

from jaxq.cli import main

if __name__ == "__main__":
    main()
