import sys

from fuzzing.batches import main

sys.exit(main())
