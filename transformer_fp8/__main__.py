import sys

from transformer_fp8._cli import main

sys.exit(main())
