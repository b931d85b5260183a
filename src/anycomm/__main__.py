from anycomm._cli import main

main()
