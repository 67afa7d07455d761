import sys

from ivope.cli.main import program

sys.exit(program())
