from tomoscope.cli import main

main()
