from raycap.cli.main import main

main()
