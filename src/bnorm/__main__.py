from bnorm.cli import main

main()
