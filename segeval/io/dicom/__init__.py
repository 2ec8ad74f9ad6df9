"""DICOM exports. No value of a patient's or a study's tags leaves this package, not even in an error."""
