from nextoken.cli import main

main()
