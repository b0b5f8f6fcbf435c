"""The three modules of GUMP-Net and their inference backends. This package does not depend on datasets or paths."""
