from pdctl.cli.main import main

main()
