from lmshard.cli import main

main()
