import sys

from primitive_cache.bench.cli import main

if __name__ == "__main__":
    sys.exit(main())
