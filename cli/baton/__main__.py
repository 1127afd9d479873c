from baton.main import main

main(prog_name="baton")
