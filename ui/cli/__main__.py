from vlm_pipeline.ui.cli.app import main

if __name__ == "__main__":
    main()
