"""Square roots of the prior covariance: f as a smooth function of standard normals."""
