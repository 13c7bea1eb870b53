from labrig.cli import main

main()
