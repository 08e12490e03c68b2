"""Word processors' documents, slides and workbooks: Office's formats old and new, OpenDocument and RTF."""
