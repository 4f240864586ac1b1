"""`python -m jaxrl`."""

from jaxrl.cli.main import main

raise SystemExit(main())
