from kvtide.cli.main import main

main()
