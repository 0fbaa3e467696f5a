"""What a corpus says of its images beside their labels: any column of a table, or a DICOM header."""
